"""One self-contained page that charts a package, layer by layer."""
