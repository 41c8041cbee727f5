"""The logger of the adapters for Transformers and TRL. It is under Transformers' own, which has a handler."""

import logging

transformers_logger = logging.getLogger("transformers.logitless")
transformers_logger.setLevel(logging.INFO)
