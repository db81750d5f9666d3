"""What is stored, and how it is read back: params, prepared examples and result files."""
