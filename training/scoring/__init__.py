"""Pure functions of evidence: splits, figures and the gate. None of them needs Django."""
