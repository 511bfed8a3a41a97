"""The files that models are saved in, and the migrations between their formats."""
