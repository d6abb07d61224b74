"""The `verl.plugins` entry point. Every process that imports verl loads it; outside a measurement it does
nothing."""

from vrambench.frameworks.marks import measuring

if measuring():
    from vrambench.frameworks.verl.marks import install

    install()
