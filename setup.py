"""Hands the facts in settings.ini to setuptools."""

from configparser import ConfigParser

from setuptools import find_packages, setup

parser = ConfigParser()
parser.read("settings.ini", encoding="utf-8")
settings = parser["DEFAULT"]
notebooks = settings["notebook_requirements"].split()

setup(
    description=settings["description"],
    author=settings["author"],
    license_expression=settings["license"],
    keywords=settings["keywords"].split(),
    python_requires=f">={settings['min_python']}",
    install_requires=settings["requirements"].split(),
    extras_require={
        "notebooks": notebooks,
        "dev": notebooks + settings["dev_requirements"].split(),
        "benchmark": settings["benchmark_requirements"].split(),
    },
    packages=find_packages(include=["pyrogp", "pyrogp.*"]),
    package_data={"pyrogp": ["py.typed"]},
)
