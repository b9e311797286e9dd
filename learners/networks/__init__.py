"""The neural networks that algorithms are built from.

`feature_extractor` turns an observation into a feature vector, using `observation_selection`,
`preprocessors`, `cnn` and `gru`. An `mlp` or a `user_network` maps features to outputs, and `distributions`
interprets those outputs as actions. `critic` maps features to a value, and `settings` configures them all.
"""
