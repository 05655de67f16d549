"""Small programs that build the README and check the docs site."""
