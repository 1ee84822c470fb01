"""Helpers under the names of `bitsandbytes.utils`."""

from nybble.formats.json_blob import pack_dict_to_tensor, unpack_tensor_to_dict

__all__ = ["pack_dict_to_tensor", "unpack_tensor_to_dict"]
