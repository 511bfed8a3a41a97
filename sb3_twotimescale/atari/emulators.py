"""Create and render ale-py's native vector env."""

from typing import TYPE_CHECKING, Any

import numpy as np
from stable_baselines3.common.vec_env.base_vec_env import tile_images

if TYPE_CHECKING:
    from ale_py.vector_env import AtariVectorEnv

FRAMES_PER_SECOND = 60
WINDOW_HEIGHT = 840


def make_native_env(settings: dict[str, Any]) -> "AtariVectorEnv":
    """Create a native vector env without its episodic life, fire reset and reward clipping, which differ from SB3's."""
    from ale_py.vector_env import AtariVectorEnv

    return AtariVectorEnv(
        **settings,
        maxpool=settings["frameskip"] > 1,
        autoreset_mode="SameStep",
        episodic_life=False,
        use_fire_reset=False,
        reward_clipping=False,
    )


class Renderer:
    """Renders the games. The native env can't render, so a second one repeats its seeds and actions in colour.

    :param settings: the arguments of the native env to render
    :param show_window: whether to also show each step in a window, at the console's frame rate
    """

    def __init__(self, settings: dict[str, Any], show_window: bool) -> None:
        from ale_py import ALEInterface, roms

        console = ALEInterface()
        console.loadROM(roms.get_rom_path(settings["game"]))  # type: ignore[arg-type]
        height, width = console.getScreenDims()
        self._native_env = make_native_env(
            settings | {"grayscale": False, "stack_num": 1, "img_height": height, "img_width": width}
        )
        self._window = _Window(FRAMES_PER_SECOND / settings["frameskip"]) if show_window else None
        self.images = np.zeros((settings["num_envs"], height, width, 3), dtype=np.uint8)

    def reset(self, seeds: np.ndarray) -> None:
        self._update_images(self._native_env.reset(seed=seeds)[0])

    def step(self, actions: np.ndarray) -> None:
        self._update_images(self._native_env.step(actions)[0])

    def _update_images(self, stacks: np.ndarray) -> None:
        self.images = stacks[:, 0]
        if self._window:
            self._window.draw(tile_images(list(self.images)))

    def close(self) -> None:
        if self._window:
            self._window.close()


class _Window:
    """A window that shows at most ``frame_rate`` images per second."""

    def __init__(self, frame_rate: float) -> None:
        try:
            import pygame
        except ImportError as error:
            raise ImportError('`render_mode="human"` requires pygame. Run: pip install pygame-ce') from error
        self._pygame = pygame
        self._clock = pygame.time.Clock()
        self._frame_rate = frame_rate

    def draw(self, image: np.ndarray) -> None:
        pygame = self._pygame
        surface = pygame.surfarray.make_surface(image.swapaxes(0, 1))
        surface = pygame.transform.scale_by(surface, WINDOW_HEIGHT / len(image))
        window = pygame.display.get_surface() or pygame.display.set_mode(surface.get_size())
        window.blit(surface, (0, 0))
        pygame.event.pump()
        pygame.display.flip()
        self._clock.tick(self._frame_rate)

    def close(self) -> None:
        self._pygame.display.quit()
