"""Values to verdicts: value definitions, limits and their learner, and the rule table. No I/O."""
