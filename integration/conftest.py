def pytest_addoption(parser):
    parser.addoption("--pretrained", action="store_true", help="download small pretrained models for the tiny ones")
    parser.addoption("--models", metavar="FOLDER", help="keep the exported models here, and reuse those that are there")
