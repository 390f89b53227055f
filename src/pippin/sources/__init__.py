"""Opens what is to be converted, as the library that wrote it would."""
