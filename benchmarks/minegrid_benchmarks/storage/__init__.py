"""Results directories, and the migrations of older formats."""
