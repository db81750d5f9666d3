"""From the files that users bring to prepared examples."""
