"""Catches GEMMs at torch's dispatcher, and turns them into Gemm records with a layer name."""
