"""Attacks, benign transforms, and the projection and verification of their outputs."""
