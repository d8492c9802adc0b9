"""These names have moved. The update is in train.py."""

from losses import assign_advantages
from minibatch import Minibatch, Sample
from ppo import assign_gae
from runtime import load_loss
from train import Updater, schedule

__all__ = ["Minibatch", "Sample", "Updater", "assign_advantages", "assign_gae", "load_loss", "schedule"]
