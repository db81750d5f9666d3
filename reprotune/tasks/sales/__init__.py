"""Sell to a simulated prospect: follow a workflow, keep nine rules, and close or walk away."""
