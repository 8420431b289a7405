"""Attack packs: files of verified perturbations, which a run imports in place of attacking."""
