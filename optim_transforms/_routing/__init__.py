"""Decides which parameters are matrices for Muon, and along which axes."""
