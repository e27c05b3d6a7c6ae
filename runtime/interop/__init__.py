"""Other libraries' arrays, streams and conventions."""
