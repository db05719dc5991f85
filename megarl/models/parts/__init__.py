"""The parts that layers are made of, such as attention and MLPs. Families share these or define their own."""
