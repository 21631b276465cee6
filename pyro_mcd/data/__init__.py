"""Users' arrays, tables and loaders as checked, standardised tensors."""
