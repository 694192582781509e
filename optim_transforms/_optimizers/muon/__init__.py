"""Muon, AdaMuon and NorMuon. Start with `recipes`."""
