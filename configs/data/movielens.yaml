# The path is a zip, a folder, the ratings file, or a name such as ml-1m to download.
kind: movielens
side_features: false
