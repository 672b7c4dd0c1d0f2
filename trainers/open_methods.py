"""The Dassl trainers of the methods other than UTL, which is in utl.py.

Each method's model and loss are in utl/methods/. utl.py shows how to override them.
"""

from utl_dassl import api

from .open_trainer import OpenTrainer
from .utl import UTL  # noqa: F401  (importing this module registers every trainer)


@api.register_trainer
class OpenUTLPlus(OpenTrainer):
    method = api.get_method("utl+")


@api.register_trainer
class OpenPrototypesPlus(OpenTrainer):
    method = api.get_method("prototypes+")


@api.register_trainer
class OpenAdaNeg(OpenTrainer):
    method = api.get_method("adaneg")


@api.register_trainer
class OpenARPL(OpenTrainer):
    method = api.get_method("arpl")


@api.register_trainer
class OpenARPLCS(OpenTrainer):
    method = api.get_method("arpl-cs")


@api.register_trainer
class OpenCLIP(OpenTrainer):
    method = api.get_method("clip")


@api.register_trainer
class OpenCLIPPE(OpenTrainer):
    method = api.get_method("clip-pe")


@api.register_trainer
class OpenCoCoOp(OpenTrainer):
    method = api.get_method("cocoop")


@api.register_trainer
class OpenCoOp(OpenTrainer):
    method = api.get_method("coop")


@api.register_trainer
class OpenCPN(OpenTrainer):
    method = api.get_method("cpn")


@api.register_trainer
class OpenGLMCM(OpenTrainer):
    method = api.get_method("gl-mcm")


@api.register_trainer
class OpenIDLike(OpenTrainer):
    method = api.get_method("id-like")


@api.register_trainer
class OpenLinearMLS(OpenTrainer):
    method = api.get_method("linear-mls")


@api.register_trainer
class OpenLMC(OpenTrainer):
    method = api.get_method("lmc")


@api.register_trainer
class OpenLoCoOp(OpenTrainer):
    method = api.get_method("locoop")


@api.register_trainer
class OpenMCM(OpenTrainer):
    method = api.get_method("mcm")


@api.register_trainer
class OpenMTuning(OpenTrainer):
    method = api.get_method("m-tuning")


@api.register_trainer
class OpenNegLabel(OpenTrainer):
    method = api.get_method("neglabel")


@api.register_trainer
class OpenNegPrompt(OpenTrainer):
    method = api.get_method("negprompt")


@api.register_trainer
class OpenPMAL(OpenTrainer):
    method = api.get_method("pmal")


@api.register_trainer
class OpenPrototypes(OpenTrainer):
    method = api.get_method("prototypes")


@api.register_trainer
class OpenRPL(OpenTrainer):
    method = api.get_method("rpl")


@api.register_trainer
class OpenTipAdapter(OpenTrainer):
    method = api.get_method("tip-adapter")


@api.register_trainer
class OpenTipAdapterF(OpenTrainer):
    method = api.get_method("tip-adapter-f")


@api.register_trainer
class OSLO(OpenTrainer):
    method = api.get_method("oslo")


# Methods from entry points, from `add_methods` or from a later release get a generated subclass.
api.register_trainers(OpenTrainer)
