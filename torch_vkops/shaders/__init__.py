"""The compiled shaders (SPIR-V), and the code that reads their interfaces."""
