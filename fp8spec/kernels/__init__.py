"""One protocol and three back ends: reference, triton and cpu."""
