"""Small utilities that import no torch."""
