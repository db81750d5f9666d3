"""From predictions to evidence: comparisons, the verdict, the gate and the page."""
