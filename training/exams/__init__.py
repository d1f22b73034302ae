"""Evidence: splits, exams, scorers, sittings and the gate."""
