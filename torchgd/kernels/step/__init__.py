"""An optimizer's step: load the tensors, call a rule, store. None knows a rule by name."""
