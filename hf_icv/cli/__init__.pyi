from . import adapter_view as adapter_view
from . import file_view as file_view
from . import lib as lib
