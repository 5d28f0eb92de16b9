"""Every container of a matrix, as something that yields blocks of rows."""
