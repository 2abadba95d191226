"""The code that Triton compiles. These modules import it, so they are imported only for a launch.

Whatever changes from call to call, such as a count of rows, is kept from the JIT's specialisation. One binary
then serves a case: the one that the self-check ran, with none compiled in the middle of a graph's capture.
"""
