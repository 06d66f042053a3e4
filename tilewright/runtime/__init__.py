"""Loading and calling compiled code. A device needs only this package and `rpc`."""
