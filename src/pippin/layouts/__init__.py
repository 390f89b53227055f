"""From a recipe's bundle to lowered models that are called in the way that an app needs."""
