import os
import tempfile

# The libraries neither download, install nor report anything, and keep no settings in a home.
os.environ |= {
    "YOLO_OFFLINE": "1",
    "YOLO_AUTOINSTALL": "false",
    "YOLO_VERBOSE": "false",
    "YOLO_CONFIG_DIR": tempfile.gettempdir(),
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
