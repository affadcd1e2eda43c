"""Plays cases on engines and judges them, for pytest, `explore`, `diagnose` and the API alike."""
