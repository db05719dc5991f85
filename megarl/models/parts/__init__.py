"""What layers are made of. Families share these, and may bring their own."""
