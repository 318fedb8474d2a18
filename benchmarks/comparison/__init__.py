"""What benchmarks/compare runs."""
