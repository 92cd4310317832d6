"""What `hf-sparse self-test` checks: every kernel against known answers, and a tiny model."""
