"""Users' arrays and tables to tensors and back."""
