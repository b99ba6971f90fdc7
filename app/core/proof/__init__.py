"""What the verify stage measures, and the rules by which it judges."""
