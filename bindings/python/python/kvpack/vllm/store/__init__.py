"""Shows any other connector on a CPU, such as LMCache's, the plain rows that a GPU would."""
