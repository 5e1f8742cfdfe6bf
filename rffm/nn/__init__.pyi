from . import F as F
from . import eval as eval
from . import layers as layers
from . import model as model
from . import train as train
