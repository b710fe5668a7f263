"""TRL."""

from memkit.integrations import Launcher, Library

LIBRARY = Library(name="trl", tested="1.20", launcher=Launcher(("trl", "trl.cli"), may_train=True))
