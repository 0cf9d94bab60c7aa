"""What happens to the rows of tables, as `kernels/layout.py` lays them out."""
