"""Small, openly licensed inputs that travel with the package. README.md credits them."""
