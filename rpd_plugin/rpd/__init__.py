"""The response-profile detector (Vashagh and Razavi-Far, arXiv 2610.10436)."""
