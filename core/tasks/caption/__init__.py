"""`mmtool caption`: vision-language models over images, features and video."""
