"""The objects that Ray's workers host. They are cheap to import, as the controller names their methods."""
