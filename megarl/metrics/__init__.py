"""The numbers of a step: computing them, watching them and storing them."""
