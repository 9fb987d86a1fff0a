"""Feature encoding, training, model storage and inference.

Each module imports only those after it in this order: `pipeline`, `inference`, `storage`, `registry`, `predictors`,
`networks`, `backends`, `delays`, `regression`, `evaluation`, `base`, `dataset`, `features`, `sequence_hashes`.
TensorFlow takes seconds to import, so it is imported only to train or run a network.
"""

import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# oneDNN kernels may sum in a different order on each run, which would make results irreproducible.
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
