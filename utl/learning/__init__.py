"""Building blocks of methods: support sets, folds, the basis, scorers and heads."""
